apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
  labels: {app.kubernetes.io/name: headrace}
spec:
  # No `replicas`, so that applying this again does not undo `kubectl scale` or an autoscaler.
  selector:
    matchLabels: {app.kubernetes.io/name: headrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headrace}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Or each start would walk every shard on a shared volume.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: headrace
          image: registry.example.com/headrace:0.2.0
          args: [run, /etc/headrace/config/headrace.yaml]
          env:
            - {name: HEADRACE_OUTPUT__SPOOL_DIR, value: /var/spool/headrace}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # See "Resources" in docs/deployment.md. No CPU limit, so that a backlog drains at full speed.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/headrace/config, readOnly: true}
            - {name: secrets, mountPath: /etc/headrace/secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: spool, mountPath: /var/spool/headrace}
      volumes:
        - name: config
          configMap: {name: headrace}
        - name: secrets
          secret: {secretName: headrace, defaultMode: 0440}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
        # For joins' temporary files. With a bucket, each partition also keeps two ranges of output.roll.size here.
        - name: spool
          emptyDir: {sizeLimit: 8Gi}
