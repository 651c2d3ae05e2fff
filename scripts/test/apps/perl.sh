# shellcheck shell=bash source=../app.sh
# Interpreter threads that build hashes and pass strings to one another.
. "$(dirname "$0")/../app.sh"
needs perl

"${on_heap[@]}" perl - <<'EOF'
use threads; use Thread::Queue; use Digest::MD5 'md5_hex';
my $queue = Thread::Queue->new;
my @workers = map { my $id = $_; threads->create(sub {
    my %table = map { ("$id-$_" => [('x' x ($_ % 300)) x 3]) } 1 .. 40000;
    $queue->enqueue(md5_hex(join ',', map { $_, @{$table{$_}} } sort keys %table));
}) } 1 .. 4;
$_->join for @workers;
print "$_\n" for sort $queue->dequeue(4);
EOF
