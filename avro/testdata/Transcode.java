import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import org.apache.avro.Schema;
import org.apache.avro.generic.*;
import org.apache.avro.io.*;

/** Reads pairs of lines, a schema and a row in Avro JSON, and prints each row as base64 of Avro binary. */
class Transcode {
  public static void main(String[] args) throws IOException {
    BufferedReader in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String text; (text = in.readLine()) != null; ) {
      Schema schema = new Schema.Parser().setValidateDefaults(true).parse(text);
      Object row = new GenericDatumReader<>(schema).read(null, DecoderFactory.get().jsonDecoder(schema, in.readLine()));
      ByteArrayOutputStream out = new ByteArrayOutputStream();
      new GenericDatumWriter<>(schema).write(row, EncoderFactory.get().directBinaryEncoder(out, null));
      System.out.println(Base64.getEncoder().encodeToString(out.toByteArray()));
    }
  }
}
