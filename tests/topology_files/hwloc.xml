<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0">
  <object type="Machine" cpuset="0x0000000f" nodeset="0x00000007">
    <info name="HostName" value="n1.example.com"/>
    <object type="Package" cpuset="0x00000003" nodeset="0x00000005">
      <object type="NUMANode" os_index="0" cpuset="0x00000003" local_memory="8589934592"/>
      <object type="NUMANode" os_index="2" cpuset="0x00000003" local_memory="1073741824"/>
      <object type="Core"><object type="PU"/><object type="PU"/></object>
      <object type="Bridge" pci_busid="0008:00:00.0" pci_type="0604 [10de:22b1] [0000:0000] 00">
        <object type="PCIDev" pci_busid="0008:0a:00.0" pci_type="0302 [10de:31c2] [10de:0000] a1">
          <object type="OSDev" name="nvml0" osdev_type="1">
            <info name="GPUModel" value="NVIDIA GB300"/>
            <info name="NVIDIAUUID" value="GPU-aaaaaaaa-0000-0000-0000-000000000000"/>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0008:0b:00.0" pci_type="0207 [15b3:1021] [15b3:0000] 00">
          <object type="OSDev" name="ib0" osdev_type="2"/>
          <object type="OSDev" name="mlx5_0" osdev_type="3">
            <info name="Port1State" value="4"/>
            <info name="Port1GID0" value="fe80:0000:0000:0000:0000:0000:0000:0011"/>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" cpuset="0x0000000c" nodeset="0x00000002">
      <object type="NUMANode" os_index="1" cpuset="0x0000000c" local_memory="8589934592"/>
      <object type="Core"><object type="PU"/><object type="PU"/></object>
      <object type="PCIDev" pci_busid="0009:0a:00.0" pci_type="0302 [10de:31c2] [10de:0000] a1"/>
    </object>
    <object type="PCIDev" pci_busid="0010:01:00.0" pci_type="0207 [15b3:1021] [15b3:0000] 00">
      <object type="OSDev" name="mlx5_1" osdev_type="3">
        <info name="Port1State" value="4"/>
        <info name="Port1GID0" value="fe80:0000:0000:0000:0000:0000:0000:0012"/>
      </object>
    </object>
  </object>
  <distances2 type="NUMANode" nbobjs="3" name="NUMALatency" indexing="os">
    <indexes>0 2 1</indexes>
    <u64values>10 80 40 80 10 120 40 120 10</u64values>
  </distances2>
</topology>
