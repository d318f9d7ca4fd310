kafka:
  bootstrap.servers: kafka.example.com:9093
  group.id: headrace
  security.protocol: SASL_SSL
  sasl.mechanism: SCRAM-SHA-512
  sasl.username: {file: /etc/headrace/secrets/kafka-username}
  sasl.password: {file: /etc/headrace/secrets/kafka-password}
schema_registry:
  url: https://registry.example.com
http:
  host: 0.0.0.0
log:
  format: json
shutdown_timeout: 45s # Below the Deployment's terminationGracePeriodSeconds.
topics:
  vehicles:
