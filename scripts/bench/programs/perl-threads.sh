#!/bin/bash
# Debian package: perl
# Multi-threaded: four Perl interpreter threads allocating in parallel, with no shared lock.
export PERL_HASH_SEED=0
exec /usr/bin/perl -Mthreads -e '
sub work {
    my ($id) = @_;
    my (%recent, $pairs);
    open my $in, "<", $ARGV[0] or die $!;
    while (<$in>) {
        next if $. % 2 != $id % 2;
        my @w = split;
        $recent{ $. % 2000 } = { map { $w[$_] => [ $w[$_ - 1], "$id:$_" ] } 1 .. $#w };
        $pairs += keys %{ $recent{ $. % 2000 } };
    }
    return $pairs;
}
print join(" ", map { $_->join } map { threads->create(\&work, $_) } 0 .. 3), "\n";
' "$DATA/words.txt"
