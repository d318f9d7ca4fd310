# The file system must have hard links, as NFS and CephFS do: a commit is one link() call.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-datasets
  labels: {app.kubernetes.io/name: headrace}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
