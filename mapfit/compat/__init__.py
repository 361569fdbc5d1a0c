"""Everything that rests on a library's private names or on the layout of its Ops, with one module for each library."""
