"""The figures of `dbsharp plot`, `landscape` and `report`."""
