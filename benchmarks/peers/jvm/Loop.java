import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.zip.CRC32C;
import org.apache.avro.Schema;
import org.apache.avro.file.DataFileConstants;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.BinaryDecoder;
import org.apache.avro.io.DecoderFactory;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** The hand-written loop on the JVM, with Avro's fast reader, and its record and decoder reused. */
public final class Loop {
  private static final int PREFIX_BYTES = 5;
  private static final int MASK_ROTATION = 15;
  private static final int MASK_DELTA = 0xa282ead8;

  private final Map<Integer, GenericDatumReader<GenericRecord>> readers = new HashMap<>();
  private final Map<String, GenericDatumReader<GenericRecord>> readersByText = new HashMap<>();
  private final ByteBuffer header = ByteBuffer.allocate(12).order(ByteOrder.LITTLE_ENDIAN);
  private final CRC32C crc = new CRC32C();
  private final JsonNode job;
  private final boolean containers;
  private final Schema schema;
  private final Examples examples;
  private BinaryDecoder decoder;
  private GenericRecord record;

  private Loop(JsonNode job) {
    this.job = job;
    containers = job.get("framing").asText().equals("container");
    List<Map.Entry<String, JsonNode>> writers = List.copyOf(job.get("schemas").properties());
    schema = parse(writers.get(writers.size() - 1).getValue().asText());
    for (var writer : writers) readers.put(Integer.valueOf(writer.getKey()), readerOf(writer.getValue().asText()));
    examples = new Examples(schema);
  }

  public static void main(String[] arguments) throws IOException {
    JsonNode jobs = new ObjectMapper().readTree(Path.of(arguments[0]).toFile());
    new Loop(jobs.get(0)).ingest();
    var system = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
    long started = System.nanoTime(), cpuStarted = system.getProcessCpuTime();
    long records = new Loop(jobs.get(1)).ingest();
    double seconds = (System.nanoTime() - started) / 1e9;
    double cpuSeconds = (system.getProcessCpuTime() - cpuStarted) / 1e9;
    Matcher peak = Pattern.compile("VmHWM:\\s*(\\d+)").matcher(Files.readString(Path.of("/proc/self/status")));
    peak.find();
    System.out.println(List.of(records, seconds, cpuSeconds, Long.parseLong(peak.group(1)) * 1024));
  }

  private long ingest() throws IOException {
    Map<String, Object> properties =
        Map.of(
            "bootstrap.servers", job.at("/config/kafka/bootstrap.servers").asText(),
            "group.id", UUID.randomUUID().toString(),
            "auto.offset.reset", "earliest",
            "enable.auto.commit", false,
            "isolation.level", "read_committed",
            "max.poll.records", 2048,
            "receive.buffer.bytes", -1);
    Path shard = Files.createDirectory(Path.of(job.get("output").asText())).resolve("0.tfrecord");
    long wanted = job.get("messages").asLong(), done = 0;
    var bytes = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(properties, bytes, bytes);
        var out = new BufferedOutputStream(Files.newOutputStream(shard), 1 << 20)) {
      consumer.subscribe(List.of(job.get("topic").asText()));
      while (done < wanted) {
        for (ConsumerRecord<byte[], byte[]> message : consumer.poll(Duration.ofMillis(50))) {
          write(out, examples.encode(decode(message.value())));
          if (++done == wanted) break;
        }
      }
    }
    return done;
  }

  private GenericRecord decode(byte[] value) throws IOException {
    if (containers) return onlyRecord(value);
    decoder = DecoderFactory.get().binaryDecoder(value, PREFIX_BYTES, value.length - PREFIX_BYTES, decoder);
    return record = readers.get(ByteBuffer.wrap(value).getInt(1)).read(record, decoder);
  }

  /** DataFileStream would parse the schema again for every message. The block is not compressed. */
  private GenericRecord onlyRecord(byte[] container) throws IOException {
    int start = DataFileConstants.MAGIC.length;
    decoder = DecoderFactory.get().binaryDecoder(container, start, container.length - start, decoder);
    Map<String, String> metadata = new HashMap<>();
    for (long left = decoder.readMapStart(); left > 0; left = left > 1 ? left - 1 : decoder.mapNext()) {
      metadata.put(decoder.readString(), decoder.readString());
    }
    decoder.skipFixed(DataFileConstants.SYNC_SIZE);
    decoder.readLong(); // The block's count,
    decoder.readLong(); // and its size.
    return record = readersByText.computeIfAbsent(metadata.get("avro.schema"), this::readerOf).read(record, decoder);
  }

  private GenericDatumReader<GenericRecord> readerOf(String writer) {
    return new GenericDatumReader<>(parse(writer), schema, new GenericData().setFastReaderEnabled(true));
  }

  private static Schema parse(String text) {
    return new Schema.Parser().setValidateDefaults(false).parse(text);
  }

  private void write(OutputStream out, byte[] example) throws IOException {
    header.putLong(0, example.length).putInt(Long.BYTES, maskedCrc(header.array(), Long.BYTES));
    out.write(header.array());
    out.write(example);
    out.write(header.putInt(0, maskedCrc(example, example.length)).array(), 0, Integer.BYTES);
  }

  private int maskedCrc(byte[] data, int length) {
    crc.reset();
    crc.update(data, 0, length);
    return Integer.rotateRight((int) crc.getValue(), MASK_ROTATION) + MASK_DELTA;
  }
}
