kafka:
  bootstrap.servers: localhost:9092
  group.id: released
output:
  path: .
  format: tfrecord
  compression: gzip
  roll: {records: 2}
http: {port: 0}
topics:
  trips:
    format: json
    evolve: true
    time: at
    where: id != 10
    features:
      add: {count: "try(CAST(seats AS BIGINT))"}
    splits: {by: id, fractions: {train: 0.6, eval: 0.4}}
  tips: {format: json, time: at}
joins:
  tipped:
    rows: trips
    labels: {tips: {key: id, within: 30m}}
