<?xml version="1.0" ?>
<nvidia_smi_log>
  <driver_version>580.10</driver_version>
  <gpu id="00000008:01:00.0">
    <product_name>NVIDIA GB300</product_name>
    <uuid>GPU-aaaa1111-0000-0000-0000-000000000000</uuid>
    <platformInfo>
      <slot_number>21</slot_number><tray_index>11</tray_index><module_id>2</module_id>
    </platformInfo>
    <c2c_mode>Enabled</c2c_mode>
    <pci><pci_domain>0008</pci_domain><pci_bus>01</pci_bus><pci_device>00</pci_device></pci>
    <fb_memory_usage><total>1024 MiB</total></fb_memory_usage>
    <fabric>
      <state>Completed</state>
      <status>Success</status>
      <cliqueId>32766</cliqueId>
      <clusterUuid>0123abcd-4567-89ef-0a1b-2c3d4e5f6071</clusterUuid>
      <health><summary>Healthy</summary><bandwidth>Full</bandwidth></health>
    </fabric>
    <compute_cap>10.3</compute_cap>
    <nvlinks>111111111111111111</nvlinks>
  </gpu>
  <gpu id="00000018:01:00.0">
    <product_name>NVIDIA GB300</product_name>
    <uuid>GPU-bbbb2222-0000-0000-0000-000000000000</uuid>
    <platformInfo>
      <slot_number>21</slot_number><tray_index>11</tray_index><module_id>1</module_id>
    </platformInfo>
    <c2c_mode>Enabled</c2c_mode>
    <pci><pci_domain>0018</pci_domain><pci_bus>01</pci_bus><pci_device>00</pci_device></pci>
    <fb_memory_usage><total>1024 MiB</total></fb_memory_usage>
    <fabric>
      <state>Completed</state>
      <status>Success</status>
      <cliqueId>32766</cliqueId>
      <clusterUuid>0123abcd-4567-89ef-0a1b-2c3d4e5f6071</clusterUuid>
      <health><summary>Healthy</summary><bandwidth>Full</bandwidth></health>
    </fabric>
    <compute_cap>10.3</compute_cap>
    <nvlinks>111011111111111110</nvlinks>
  </gpu>
</nvidia_smi_log>
