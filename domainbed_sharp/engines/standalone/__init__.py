"""ERM and a train loop of our own, for where there is no DomainBed checkout."""
