"""One whole program for each trap: `broken`, `fixed` and their `inputs`. Readers see these files as they are."""
