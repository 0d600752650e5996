"""`autotune precompile`: from a recording and the winners to every binary that serving can need."""
