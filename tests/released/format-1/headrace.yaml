kafka:
  bootstrap.servers: localhost:9092
  group.id: released
output:
  path: .
  compression: gzip
  roll: {records: 4}
http: {port: 0}
topics:
  rides:
    framing: none
    schema: ride.avsc
    features:
      overrides: {place: {shape: [2]}, fare: {dtype: float64}}
    splits: {by: driver, fractions: {train: 0.6, eval: 0.4}}
    folders: day
