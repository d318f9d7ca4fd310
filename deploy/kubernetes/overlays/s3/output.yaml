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
            - {name: HEADRACE_OUTPUT__PATH, value: "s3://example-bucket/datasets"}
            - {name: HEADRACE_OUTPUT__OPTIONS__REGION, value: us-east-1}
            # Leave these two out where the pod has a role of its own.
            - name: HEADRACE_OUTPUT__OPTIONS__ACCESS_KEY_ID__FILE
              value: /etc/headrace/secrets/s3-access-key-id
            - name: HEADRACE_OUTPUT__OPTIONS__SECRET_ACCESS_KEY__FILE
              value: /etc/headrace/secrets/s3-secret-access-key
