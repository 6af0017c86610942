"""One reader for each kind of DATA. Each gives a `Dataset`."""
