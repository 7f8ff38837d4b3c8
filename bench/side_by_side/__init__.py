"""Times moejit and its peers on the same data, in turns. See docs/side-by-side.md."""
