# mailer.rb SEED LENGTH: 20 threads render digests from a template, compress and encode them, and cache a preview.
require "erb"
require "json"
require "zlib"

SEED = Integer(ARGV[0])
DIGEST = ERB.new("<% posts.each do |post| %><h2><%= post['title'] %></h2><p><%= post['text'] %></p><% end %>")

def deliver(job, previews)
  random = Random.new(SEED + job)
  count = (job % 80).zero? ? 1500 : 5 + random.rand(60)
  stored = JSON.generate(Array.new(count) { |n| { title: "post #{n}", text: "word " * (2**random.rand(2.0..9.5)) } })
  sleep 0.001 # As if for a database, so that the threads take turns.
  html = DIGEST.result_with_hash(posts: JSON.parse(stored))
  attachment = [Zlib.deflate(html, Zlib::BEST_SPEED)].pack("m")
  sleep 0.001
  previews[job % 1500] = html[0, 200 + random.rand(3000)] + "..."
  Zlib.crc32(attachment)
end

jobs, results, previews = Queue.new, Queue.new, {}
count = (4000 * Float(ARGV[1])).ceil
count.times { |job| jobs << job }
Thread.abort_on_exception = true
20.times { Thread.new { loop { results << deliver(jobs.pop, previews) } } }
puts Array.new(count) { results.pop }.sum, "idle"
$stdout.flush
$stdin.read
