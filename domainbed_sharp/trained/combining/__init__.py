"""`dbsharp combine`: ensembles and soups of the runs of a sweep, written as run folders."""
