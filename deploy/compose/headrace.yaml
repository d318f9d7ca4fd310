# The config of docker-compose.yml, for both the producer and the service.
kafka:
  bootstrap.servers: kafka:19092
  group.protocol: consumer # Needs Kafka 4. Replicas join and leave without stopping the others.
schema_registry:
  url: http://registry:8081
output:
  path: /data
  roll: {age: 30s} # Short, so that there is soon something to look at.
  compact: true # Or such short rolls would leave some 35,000 shards a day.
http:
  host: 0.0.0.0
shutdown_timeout: 20s
topics:
  vehicles:
    splits: {by: vehicle, fractions: {train: 0.9, eval: 0.1}}
