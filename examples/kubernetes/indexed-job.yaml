# Eight hosts that train, and a spare. Kubernetes replaces a pod, and the others carry on meanwhile.
apiVersion: batch/v1
kind: Job
metadata: {name: gpt, namespace: training}
spec:
  completionMode: Indexed
  completions: 9
  parallelism: 9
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
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: trainer
          image: stint:latest
          command: [stint, run, --ranks=64, --processes=8, --expect=gpus=8]
          args: [--, train_gpt_cuda, --device=cuda, --data=/shared/text.txt, --steps=100000]
          env:
            - {name: STINT_RUN_DIR, value: /shared/run}
            - {name: STINT_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: shm, emptyDir: {medium: Memory}}
