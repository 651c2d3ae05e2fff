# shellcheck shell=bash source=../app.sh
# The compiler, assembler and linker, and then the program that they made.
. "$(dirname "$0")/../app.sh"
needs g++

cat >words.cc <<'EOF'
#include <iostream>
#include <map>
#include <sstream>
int main() {
    std::map<std::string, int> counts;
    for (int n = 0; n < 200000; n++) counts[(std::ostringstream() << n * 31 % 5003).str()]++;
    std::cout << counts.size() << ' ' << counts.begin()->second << '\n';
}
EOF
"${on_heap[@]}" g++ -std=c++17 -O2 -o words words.cc
sha256sum words
"${on_heap[@]}" ./words
