# shellcheck shell=bash source=../app.sh
# The compiler, the JIT, and threads with direct buffers and native zlib streams.
. "$(dirname "$0")/../app.sh"
needs java

cat >Main.java <<'EOF'
import java.nio.ByteBuffer;
import java.util.stream.IntStream;
import java.util.zip.*;

public class Main {
    static long checksum(int n) {
        ByteBuffer plain = ByteBuffer.allocateDirect(n * 200), packed = ByteBuffer.allocateDirect(n * 300 + 100);
        while (plain.hasRemaining()) plain.putInt(plain.position() % n);
        Deflater deflater = new Deflater(1);
        deflater.setInput(plain.flip());
        deflater.finish();
        long sum = deflater.deflate(packed) + (long) deflater.getAdler();
        deflater.end();
        return sum;
    }

    public static void main(String[] arguments) {
        System.out.println(IntStream.range(1, 1000).parallel().mapToLong(Main::checksum).sum());
    }
}
EOF
"${on_heap[@]}" java -XX:-UsePerfData -XX:MaxDirectMemorySize=64m Main.java
