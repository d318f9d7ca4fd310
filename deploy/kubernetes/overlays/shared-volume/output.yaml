apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  template:
    spec:
      containers:
        - name: headrace
          env:
            - {name: HEADRACE_OUTPUT__PATH, value: /data}
          volumeMounts:
            - {name: datasets, mountPath: /data}
      volumes:
        - name: datasets
          persistentVolumeClaim: {claimName: headrace-datasets}
