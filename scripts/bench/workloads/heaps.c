// heaps SHAPE COUNT: leaves so many blocks live at exit, for the leak scan.
// A "list" is linked in the order of allocation, and a "tree" at random.
#include <stdlib.h>
#include <string.h>

struct node {
  struct node *next, *child;
  long value;
};

static struct node *volatile root;

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  size_t count = strtoul(argv[2], NULL, 10);
  int is_tree = strcmp(argv[1], "tree") == 0;
  struct node **all = malloc(count * sizeof *all);
  for (size_t i = 0; i < count; i++) {
    all[i] = calloc(1, sizeof **all);
    struct node **link = &all[0]->next;
    if (is_tree && i > 0) link = &all[random() % i]->child;
    if (i > 0) all[i]->next = *link, *link = all[i];
  }
  root = all[0];
  free(all);
  return 0;
}
