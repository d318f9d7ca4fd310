# Compares the last day with a baseline, and fails on drift. See docs/drift.md.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: headrace-drift
  labels: {app.kubernetes.io/name: headrace-drift}
spec:
  schedule: "0 6 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 1800
      backoffLimit: 2
      # Trying again can outlast an outage (1), but changes neither a mistake (2) nor drift (3).
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3]}
      template:
        metadata:
          # Not the service's label, or its disruption budget and its monitor would select this pod.
          labels: {app.kubernetes.io/name: headrace-drift}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: drift
              image: registry.example.com/headrace:0.2.0
              args:
                - drift
                - s3://example-bucket/datasets/vehicles
                - /etc/headrace/baseline/baseline.json
                - --last=1d
              env:
                - {name: AWS_REGION, value: us-east-1}
                # Leave these two out where the pod has a role of its own.
                - name: AWS_ACCESS_KEY_ID
                  valueFrom: {secretKeyRef: {name: headrace, key: s3-access-key-id}}
                - name: AWS_SECRET_ACCESS_KEY
                  valueFrom: {secretKeyRef: {name: headrace, key: s3-secret-access-key}}
              resources:
                requests: {cpu: 500m, memory: 512Mi}
                limits: {memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: baseline, mountPath: /etc/headrace/baseline, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: baseline
              configMap: {name: headrace-baseline}
            - name: tmp
              emptyDir: {sizeLimit: 256Mi}
