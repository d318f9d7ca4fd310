# A starting point. Try it with `headrace check config/headrace.yaml`; docs/configuration.md has every key.
# Relative paths start at this file.

kafka: # librdkafka's properties
  bootstrap.servers: localhost:9092
  # security.protocol: SASL_SSL
  # sasl.mechanism: SCRAM-SHA-256
  # sasl.username: headrace
  # sasl.password: {file: /run/secrets/kafka-password} # or set HEADRACE_KAFKA__SASL_PASSWORD

schema_registry: # SchemaRegistryClient's properties
  url: http://localhost:8081

output:
  path: ../dataset # or s3://bucket/prefix
  format: tfrecord # or parquet
  # compression: gzip # tfrecord: none | gzip | zlib. parquet: snappy | zstd | none
  roll: {size: 128MiB, age: 5m} # a shard closes at whichever comes first
  # compact: true # merge small shards, towards roll.size

http: {host: 127.0.0.1, port: 9464} # the status page, /metrics, /healthz and /readyz

topics:
  # `headrace demo --send-to config/headrace.yaml` fills this topic. Every key under it is optional.
  vehicles:
    format: avro # avro | protobuf | json | example
    framing: confluent # confluent | apicurio | glue | single-object | container | length-prefixed | none
    evolve: true # add features as the producers add fields
    start: earliest # earliest | latest | a time such as 2026-01-31T12:00:00Z
    on_error: dead-letter # dead-letter | skip | stop
    features:
      exclude: [fault_codes]
      metadata: [partition, offset]
      overrides:
        tyre_kpa: {shape: [4]} # dense, not ragged
        engine.oil_kpa: {fill: -1} # what a null becomes
    splits: {by: vehicle, fractions: {train: 0.9, eval: 0.1}}
    folders: day # none | day | hour
    # retain: 30d # remove older rows; the default is to keep them for ever
    # time: time # the feature with each row's time; the default is Kafka's
    # where: speed_kph > 0 # SQL; docs/row-steps.md also has `sample` and `features.add`

# To add labels from another topic, see docs/joins.md, or try `headrace demo --clicks`.
