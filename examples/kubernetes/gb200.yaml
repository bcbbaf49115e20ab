# One NVL72 rack of GB200 or GB300, with a spare tray. The ComputeDomain gives the pods the IMEX
# channel that NVLink between hosts needs. For several racks, make the affinity a preferred one.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata: {name: gpt, namespace: training}
spec:
  numNodes: 0  # It is deprecated. With 0, no pod waits for the others to start.
  channel:
    resourceClaimTemplate: {name: gpt-channel}
---
apiVersion: batch/v1
kind: Job
metadata: {name: gpt-rack, namespace: training}
spec:
  completionMode: Indexed
  completions: 17
  parallelism: 17
  backoffLimitPerIndex: 2147483647
  podReplacementPolicy: TerminatingOrFailed  # A pod on a dead Node never gets to fail.
  template:
    metadata:
      labels: {app.kubernetes.io/name: stint}
    spec:
      serviceAccountName: stint
      restartPolicy: Never
      terminationGracePeriodSeconds: 180  # For the last step and its save.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: kubernetes.io/arch, value: arm64, effect: NoSchedule}  # As GKE taints Arm Nodes.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      resourceClaims:
        - {name: channel, resourceClaimTemplateName: gpt-channel}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: nvidia.com/gpu.clique
              labelSelector:
                matchLabels: {batch.kubernetes.io/job-name: gpt-rack}
      containers:
        - name: trainer
          image: stint:latest
          command: [stint, run, --ranks=64, --processes=4, "--expect=gpus=4,nvlinks=18"]
          args: [--, train_gpt_cuda, --device=cuda, --data=/shared/text.txt, --steps=100000,
                 --tensor-parallel=4]
          env:
            - {name: STINT_RUN_DIR, value: /shared/run}
            - {name: STINT_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            limits: {nvidia.com/gpu: 4}
            claims: [{name: channel}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: shm, emptyDir: {medium: Memory}}
