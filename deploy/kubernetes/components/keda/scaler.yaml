apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: headrace
spec:
  scaleTargetRef: {name: headrace}
  minReplicaCount: 1 # From zero, a group that has never committed would not be scaled up.
  maxReplicaCount: 12
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # The group's lag drops at every commit. Look back over several, or replicas would come and go.
        scaleDown: {stabilizationWindowSeconds: 900}
  triggers:
    - type: kafka
      authenticationRef: {name: headrace}
      metadata:
        bootstrapServers: kafka.example.com:9093
        consumerGroup: headrace
        offsetResetPolicy: earliest
        sasl: scram_sha512
        tls: enable
        # Records in open shards count as lag here, so keep this above what one replica holds open.
        lagThreshold: "5000000"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: headrace
spec:
  secretTargetRef:
    - {parameter: username, name: headrace, key: kafka-username}
    - {parameter: password, name: headrace, key: kafka-password}
