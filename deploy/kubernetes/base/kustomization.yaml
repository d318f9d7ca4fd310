# The service, with nowhere to write yet: apply one of ../overlays, which set the output.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - disruption-budget.yaml
# The generated name holds a hash of the file, so an edit rolls the pods.
configMapGenerator:
  - name: headrace
    files: [headrace.yaml]
