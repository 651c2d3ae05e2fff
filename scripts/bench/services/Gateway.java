// Gateway SEED LENGTH: a pool of 400 threads compresses messages through direct buffers. zlib's state, the
// buffers and the JVM's own threads and compiler are what use malloc.
import java.math.BigInteger;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.SplittableRandom;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.zip.CRC32;
import java.util.zip.Deflater;
import java.util.zip.Inflater;

public class Gateway {
  static long relay(long seed) throws Exception {
    var random = new SplittableRandom(seed);
    int length = (int) Math.pow(2, random.nextDouble(9, random.nextInt(100) == 0 ? 20 : 16));
    var message = ByteBuffer.allocateDirect(length);
    while (message.remaining() >= Long.BYTES) message.putLong(random.nextInt(200));
    var packed = ByteBuffer.allocateDirect(length + 100);
    var deflater = new Deflater(Deflater.BEST_SPEED);
    deflater.setInput(message.flip());
    deflater.finish();
    deflater.deflate(packed);
    Thread.sleep(random.nextInt(20)); // As if for another server, with the stream still open.
    deflater.end();
    var inflater = new Inflater();
    inflater.setInput(packed.flip());
    inflater.inflate(message.clear());
    inflater.end();
    var checksum = new CRC32();
    checksum.update(message.flip());
    return checksum.getValue();
  }

  public static void main(String[] arguments) throws Exception {
    long seed = new BigInteger(arguments[0]).longValue(), total = 0;
    var pool = Executors.newFixedThreadPool(400, task -> {
      var thread = new Thread(task);
      thread.setDaemon(true);
      return thread;
    });
    var replies = new ArrayList<Future<Long>>();
    for (int n = 0; n < 16_000 * Double.parseDouble(arguments[1]); n++) {
      long own = seed * 1_000_003 + n;
      replies.add(pool.submit(() -> relay(own)));
    }
    for (var reply : replies) total += reply.get();
    // Direct buffers are freed only after a collection.
    System.gc();
    System.out.println(total + "\nidle");
    System.in.read();
  }
}
