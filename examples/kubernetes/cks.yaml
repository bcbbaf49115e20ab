# CoreWeave's CKS: InfiniBand, checkpoints in its object storage through LOTA, and no pod on a Node
# that fails the full checks. The launcher places ranks by CoreWeave's labels. It needs cordon.yaml.
apiVersion: batch/v1
kind: Job
metadata: {name: gpt-cks, namespace: training}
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
      initContainers:
        - name: check
          image: stint:latest
          command: [stint, check, "--expect=gpus=8,ports=8,port_gbit=400", --run-dir=/shared/run,
                    --on-quarantine=stint cordon]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            limits: {nvidia.com/gpu: 8, rdma/ib: 1}
          volumeMounts:
            - {name: shared, mountPath: /shared}
      containers:
        - name: trainer
          image: stint:latest
          command: [stint, run, --ranks=64, --processes=8, --on-quarantine=stint cordon]
          args: [--, train_gpt_cuda, --device=cuda, --data=/shared/text.txt, --steps=100000]
          env:
            - {name: STINT_RUN_DIR, value: /shared/run}
            - {name: STINT_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: STINT_CHECKPOINT_DIR, value: "s3://checkpoints/gpt"}
            - {name: AWS_ENDPOINT_URL, value: "http://cwlota.com"}
            - {name: NCCL_IB_HCA, value: ibp}
          envFrom:
            - secretRef: {name: object-storage}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION
          resources:
            limits: {nvidia.com/gpu: 8, rdma/ib: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}
        - {name: shm, emptyDir: {medium: Memory}}
