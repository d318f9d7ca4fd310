// Prints captured.jsonl: change events made by Debezium's classes and written by Kafka Connect's JsonConverter.
// With the jars of connect-json 4.1.1 and debezium-core 3.4.3.Final: java -cp 'jars/*' Capture.java

import io.debezium.data.Envelope;
import io.debezium.data.VariableScaleDecimal;
import io.debezium.time.*;
import java.math.BigDecimal;
import java.time.*;
import java.util.List;
import java.util.Map;
import org.apache.kafka.connect.data.Decimal;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.json.JsonConverter;

public class Capture {
    public static void main(String[] arguments) {
        var moment = OffsetDateTime.parse("2026-01-31T12:30:45.123456+02:00");
        var local = moment.toLocalDateTime();
        var variable = VariableScaleDecimal.optionalSchema();
        Object[][] columns = {
            {"id", Schema.INT32_SCHEMA, 7},
            {"small", Schema.OPTIONAL_INT16_SCHEMA, (short) -3},
            {"ratio", Schema.FLOAT64_SCHEMA, Double.NEGATIVE_INFINITY},
            {"blob", Schema.BYTES_SCHEMA, new byte[] {0, -1, 65}},
            {"price", Decimal.builder(2).defaultValue(new BigDecimal("1.50")).build(), new BigDecimal("-1234.56")},
            {"hundreds", Decimal.builder(-2).defaultValue(new BigDecimal("3E+2")).build(), new BigDecimal("12E+2")},
            {"amount", variable, VariableScaleDecimal.fromLogical(variable, new BigDecimal("0.000123"))},
            {"prices", SchemaBuilder.array(Decimal.schema(1)).build(), List.of(new BigDecimal("2.5"))},
            {"by_name", SchemaBuilder.map(Schema.STRING_SCHEMA, Schema.BYTES_SCHEMA).build(), Map.of("a", new byte[] {1})},
            {"by_number", SchemaBuilder.map(Schema.INT32_SCHEMA, Decimal.schema(1)).build(), Map.of(4, new BigDecimal("0.5"))},
            {"connect_date", org.apache.kafka.connect.data.Date.SCHEMA, new java.util.Date(2 * 86_400_000L)},
            {"connect_time", org.apache.kafka.connect.data.Time.SCHEMA, new java.util.Date(1500)},
            {"connect_timestamp", org.apache.kafka.connect.data.Timestamp.SCHEMA, java.util.Date.from(moment.toInstant())},
            {"date", Date.schema(), Date.toEpochDay(local, null)},
            {"time", Time.schema(), Time.toMilliOfDay(local, false)},
            {"micro_time", MicroTime.schema(), MicroTime.toMicroOfDay(local, false)},
            {"nano_time", NanoTime.schema(), NanoTime.toNanoOfDay(local, false)},
            {"timestamp", Timestamp.schema(), Timestamp.toEpochMillis(local, null)},
            {"micro_timestamp", MicroTimestamp.schema(), MicroTimestamp.toEpochMicros(local, null)},
            {"nano_timestamp", NanoTimestamp.schema(), NanoTimestamp.toEpochNanos(local, null)},
            {"zoned_timestamp", ZonedTimestamp.builder().defaultValue("1970-01-01T00:00:01Z").build(), ZonedTimestamp.toIsoString(moment, null)},
            {"zoned_time", ZonedTime.schema(), ZonedTime.toIsoString(moment, null)},
            {"iso_date", IsoDate.schema(), IsoDate.toIsoString(local.toLocalDate(), null)},
            {"iso_time", IsoTime.schema(), IsoTime.toIsoString(local.toLocalTime(), false)},
            {"iso_timestamp", IsoTimestamp.schema(), IsoTimestamp.toIsoString(local, null)},
        };
        var rows = SchemaBuilder.struct().name("shop.public.things.Value").optional();
        for (var column : columns) rows.field((String) column[0], (Schema) column[1]);
        var row = new Struct(rows.build());
        for (var column : columns) row.put((String) column[0], column[2]);
        var source = new Struct(SchemaBuilder.struct().field("db", Schema.STRING_SCHEMA).build()).put("db", "shop");
        var envelope = Envelope.defineSchema().withName("shop.public.things.Envelope")
            .withRecord(row.schema()).withSource(source.schema()).build();
        var now = moment.toInstant();
        print(true, "BASE64", envelope.schema(), envelope.create(row, source, now));
        print(true, "NUMERIC", envelope.schema(), envelope.delete(row, source, now));
        print(false, "BASE64", envelope.schema(), envelope.update(row, row, source, now));
        print(false, "NUMERIC", envelope.schema(), envelope.read(row, source, now));
        print(false, "BASE64", envelope.schema(), envelope.truncate(source, now));
    }

    static void print(boolean schemas, String decimals, Schema schema, Object value) {
        var converter = new JsonConverter();
        converter.configure(Map.of("schemas.enable", schemas, "decimal.format", decimals), false);
        System.out.println(new String(converter.fromConnectData("things", schema, value)));
    }
}
