#define X 8
