// Names nothing in kerf, not even malloc, so only the packaging can keep the library linked.
#include <kerf.h>

#include <string>

int main(int, char **arguments) { return (std::string(100, 'x') + arguments[0]).empty(); }
