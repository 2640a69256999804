# What a driver inside the cluster needs, to make a Dask cluster and reach its scheduler.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tevol-driver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tevol-driver
rules:
  - {apiGroups: [kubernetes.dask.org], resources: [daskclusters], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  # A run works without these three, but only they say why a pod or its container was never made.
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  - {apiGroups: [kubernetes.dask.org], resources: [daskclusters, daskworkergroups], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tevol-driver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tevol-driver}
subjects:
  - {kind: ServiceAccount, name: tevol-driver}
