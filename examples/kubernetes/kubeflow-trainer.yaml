# Kubeflow Trainer v2. Its torch policy sets PET_NNODES and PET_NPROC_PER_NODE, from which the
# launcher takes the ranks. Trainer sets the Job's size.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: gpt, namespace: training}
spec:
  runtimeRef: {name: stint, kind: TrainingRuntime}
  trainer: {numNodes: 8, numProcPerNode: 8}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata: {name: stint, namespace: training}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              completionMode: Indexed
              completions: 1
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
                    - name: node
                      image: stint:latest
                      command: [stint, run, --expect=gpus=8]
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
