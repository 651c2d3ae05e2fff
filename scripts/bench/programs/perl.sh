#!/bin/bash
# Debian package: perl
# Perl: a hash of hashes of word pairs, built and torn down.
export PERL_HASH_SEED=0
exec /usr/bin/perl -e '
my %next;
while (<>) {
    my @w = split;
    push @{ $next{ $w[$_ - 1] }{ $w[$_] } }, "$.:$_" for 1 .. $#w;
}
my $pairs = 0;
$pairs += keys %{ $next{$_} } for sort keys %next;
print scalar(keys %next), " $pairs\n";
undef %next;
' "$DATA/words.txt"
