#!/bin/bash
# Debian package: gawk
# GNU awk: a concordance in arrays of arrays, with strings that grow by appending.
export LC_ALL=C
exec /usr/bin/gawk '
{ for (i = 2; i <= NF; i++) { follows[$(i - 1)][toupper($i)]++; lines[$i] = lines[$i] " " NR } }
END {
  for (word in follows) pairs += length(follows[word])
  for (word in lines) uses += split(lines[word], numbers)
  delete follows
  print pairs, uses
}' "$DATA/words.txt"
