"""Internal: a package for each host. Each only translates, and is imported when it is used."""
