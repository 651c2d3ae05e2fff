#!/bin/bash
# Debian package: ruby
# Ruby: the bodies of strings, arrays and hashes come from malloc, and the collector frees them in bursts.
exec /usr/bin/ruby --disable-gems -e '
lines = File.readlines(ARGV[0])
recent = Array.new(5000)
bytes = lines.cycle(2).with_index.sum do |line, i|
  words = line.split
  recent[i % recent.size] = words.to_h { |word| [word, line.sub(word, word.upcase)] }
  words.sort.join(",").size
end
puts bytes, recent.sum(&:size)
' "$DATA/words.txt"
