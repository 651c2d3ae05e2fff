// Allocates only through the standard library.
#include <map>
#include <string>

namespace shop {
struct Index {
  std::map<int, std::string> names;
  void add(int key) { names[key] = std::string(500, 'x'); }
};
}  // namespace shop

int main() {
  shop::Index index;
  for (int key = 0; key < 1000; key++) index.add(key);
}
