import java.io.File;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.HexFormat;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.avro.file.DataFileReader;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;

/** Prints the records of Avro containers, read by Apache's library, one to a line. */
class Dump {
  static final HexFormat HEX = HexFormat.of();

  static String spell(Object v) {
    if (v instanceof Double || v instanceof Float) {
      double d = ((Number) v).doubleValue();
      return Double.isNaN(d) ? "NaN" : "f" + HEX.toHexDigits(Double.doubleToLongBits(d));
    }
    if (v instanceof CharSequence s) {
      return "s" + HEX.formatHex(s.toString().getBytes(StandardCharsets.UTF_8));
    }
    if (v instanceof ByteBuffer b) {
      return "b" + HEX.formatHex(b.array(), b.position(), b.limit());
    }
    if (v instanceof List<?> list) {
      return list.stream().map(Dump::spell).collect(Collectors.joining(",", "[", "]"));
    }
    if (v instanceof GenericRecord r) {
      return r.getSchema().getFields().stream().map(f -> spell(r.get(f.pos()))).collect(Collectors.joining(",", "{", "}"));
    }
    return String.valueOf(v);
  }

  public static void main(String[] names) throws Exception {
    for (String name : names) {
      try (var records = new DataFileReader<GenericRecord>(new File(name), new GenericDatumReader<>())) {
        for (GenericRecord r : records) {
          System.out.println(r.getSchema().getFields().stream()
              .map(f -> f.name() + "=" + spell(r.get(f.pos())))
              .collect(Collectors.joining(" ")));
        }
      }
    }
  }
}
