apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: headrace
  labels: {app.kubernetes.io/name: headrace}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: headrace}
  jobLabel: app.kubernetes.io/name # The dashboard and the alerts expect job="headrace".
  podMetricsEndpoints:
    - {port: http, interval: 15s}
