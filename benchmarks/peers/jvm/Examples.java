import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Consumer;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.util.Utf8;
import org.tensorflow.proto.BytesList;
import org.tensorflow.proto.Example;
import org.tensorflow.proto.Feature;
import org.tensorflow.proto.Features;
import org.tensorflow.proto.FloatList;
import org.tensorflow.proto.Int64List;

/** Turns a record into the Example that Headrace writes. The schema is walked once. */
final class Examples {
  /** One feature's values in the current record. */
  private static final class Column {
    final String name;
    final FloatList.Builder floats = FloatList.newBuilder();
    final Int64List.Builder integers = Int64List.newBuilder();
    final BytesList.Builder bytes = BytesList.newBuilder();

    Column(String name) {
      this.name = name;
    }

    void moveTo(Features.Builder features) {
      if (floats.getValueCount() > 0) {
        features.putFeature(name, Feature.newBuilder().setFloatList(floats).build());
        floats.clear();
      } else if (integers.getValueCount() > 0) {
        features.putFeature(name, Feature.newBuilder().setInt64List(integers).build());
        integers.clear();
      } else if (bytes.getValueCount() > 0) {
        features.putFeature(name, Feature.newBuilder().setBytesList(bytes).build());
        bytes.clear();
      }
    }
  }

  private final List<Column> columns = new ArrayList<>();
  private final Consumer<Object> root;

  Examples(Schema schema) {
    root = compile(schema, "", 0);
  }

  byte[] encode(GenericRecord record) {
    root.accept(record);
    Features.Builder features = Features.newBuilder();
    for (Column column : columns) column.moveTo(features);
    return Example.newBuilder().setFeatures(features).build().toByteArray();
  }

  private Column column(String name) {
    columns.add(new Column(name));
    return columns.get(columns.size() - 1);
  }

  /** What it returns takes a value, or null for what lies under a null. */
  private Consumer<Object> compile(Schema schema, String name, int depth) {
    return switch (schema.getType()) {
      case UNION -> nullable(schema, name, depth);
      case RECORD -> record(schema, name.isEmpty() ? "" : name + ".", depth);
      case ARRAY -> array(schema, name, depth);
      default -> scalar(schema, column(name));
    };
  }

  private static Consumer<Object> scalar(Schema schema, Column column) {
    return switch (schema.getType()) {
      case FLOAT, DOUBLE -> value -> column.floats.addValue(value == null ? 0 : ((Number) value).floatValue());
      case INT, LONG -> value -> column.integers.addValue(value == null ? 0 : ((Number) value).longValue());
      case BOOLEAN -> value -> column.integers.addValue(Boolean.TRUE.equals(value) ? 1 : 0);
      default -> value -> column.bytes.addValue(byteString(value));
    };
  }

  private static ByteString byteString(Object value) {
    if (value instanceof Utf8 text) return ByteString.copyFrom(text.getBytes(), 0, text.getByteLength());
    return value == null ? ByteString.EMPTY : ByteString.copyFrom((ByteBuffer) value);
  }

  private Consumer<Object> nullable(Schema union, String name, int depth) {
    Schema inner = union.getTypes().get(union.getTypes().get(0).getType() == Schema.Type.NULL ? 1 : 0);
    Consumer<Object> put = compile(inner, name, depth);
    if (depth == 0 && inner.getType() != Schema.Type.RECORD && inner.getType() != Schema.Type.ARRAY) {
      return value -> {
        if (value != null) put.accept(value);
      };
    }
    Column mask = column(name + "-present");
    return value -> {
      mask.integers.addValue(value == null ? 0 : 1);
      put.accept(value);
    };
  }

  private Consumer<Object> record(Schema schema, String prefix, int depth) {
    List<Consumer<Object>> fields = new ArrayList<>();
    for (Schema.Field field : schema.getFields()) fields.add(compile(field.schema(), prefix + field.name(), depth));
    return value -> {
      for (int index = 0; index < fields.size(); index++) {
        fields.get(index).accept(value == null ? null : ((GenericRecord) value).get(index));
      }
    };
  }

  private Consumer<Object> array(Schema schema, String name, int depth) {
    Consumer<Object> put = compile(schema.getElementType(), name, depth + 1);
    Column lengths = depth > 0 ? column(name + "-lengths") : null;
    return value -> {
      List<?> items = value == null ? List.of() : (List<?>) value;
      if (lengths != null) lengths.integers.addValue(items.size());
      for (int index = 0; index < items.size(); index++) put.accept(items.get(index));
    };
  }
}
