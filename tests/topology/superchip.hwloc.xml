<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xf" complete_cpuset="0xf" allowed_cpuset="0xf" nodeset="0xf" complete_nodeset="0xf" allowed_nodeset="0xf">
    <object type="Package" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x5" complete_nodeset="0x5">
      <object type="NUMANode" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x1" complete_nodeset="0x1" local_memory="4096"/>
      <object type="NUMANode" subtype="GPUMemory" os_index="2" cpuset="0x3" complete_cpuset="0x3" nodeset="0x4" complete_nodeset="0x4" local_memory="4096"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x5" complete_nodeset="0x5"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x5" complete_nodeset="0x5"/>
      <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
        <object type="OSDev" name="ibp3s0" osdev_type="3"/>
      </object>
      <object type="PCIDev" pci_busid="0008:01:00.0" pci_type="0302 [10de:2941] [0000:0000] 00"/>
    </object>
    <object type="Package" os_index="1" cpuset="0xc" complete_cpuset="0xc" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0xc" complete_cpuset="0xc" nodeset="0x2" complete_nodeset="0x2" local_memory="4096"/>
      <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="3" cpuset="0x8" complete_cpuset="0x8" nodeset="0x2" complete_nodeset="0x2"/>
    </object>
    <object type="Group" cpuset="0x0" complete_cpuset="0x0" nodeset="0x8" complete_nodeset="0x8" kind="1001" subkind="0">
      <object type="NUMANode" os_index="3" cpuset="0x0" complete_cpuset="0x0" nodeset="0x8" complete_nodeset="0x8" local_memory="4096"/>
      <object type="PCIDev" pci_busid="0018:01:00.0" pci_type="0302 [10de:2941] [0000:0000] 00"/>
    </object>
    <object type="PCIDev" pci_busid="0010:03:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
      <object type="OSDev" name="ibP16p3s0" osdev_type="3"/>
    </object>
  </object>
  <distances2 type="NUMANode" nbobjs="4" kind="5" name="NUMALatency" indexing="os">
    <indexes length="8">0 1 2 3 </indexes>
    <u64values length="54">10 40 80 120 40 10 120 80 80 120 10 255 120 80 255 10 </u64values>
  </distances2>
</topology>
