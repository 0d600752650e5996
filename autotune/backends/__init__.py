"""How each kind of kernel is compiled and launched."""
