kafka:
  bootstrap.servers: localhost:9092
output:
  path: dataset
http: {port: 0}
log: {level: warning}
topics:
  impressions:
    format: json
    framing: none
    schema: impressions.avsc
    time: shown_at
    where: not is_bot
    features:
      add: {hour: hour(shown_at)}
      overrides:
        recent: {shape: [3], fit: last}
  clicks: {format: json, framing: none, schema: clicks.avsc, time: clicked_at}
  customers: {format: json, framing: none, schema: customers.avsc, time: changed_at}
joins:
  ctr:
    rows: impressions
    labels:
      clicks: {key: request, within: 30m}
    lookups:
      customers: {key: {user: id}}
    sample: {keep: 0.25, where: clicks = 0, by: request}
