<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v13.dtd">
<nvidia_smi_log>
  <attached_gpus>2</attached_gpus>
  <gpu id="00000008:0A:00.0">
    <product_name>NVIDIA GB300</product_name>
    <uuid>GPU-aaaaaaaa-0000-0000-0000-000000000000</uuid>
    <platformInfo>
      <slot_number>7</slot_number>
      <tray_index>3</tray_index>
      <module_id>2</module_id>
    </platformInfo>
    <c2c_mode>Enabled</c2c_mode>
    <fb_memory_usage>
      <total>284208 MiB</total>
    </fb_memory_usage>
    <fabric>
      <state>Completed</state>
      <status>Success</status>
      <cliqueId>32766</cliqueId>
      <clusterUuid>11111111-2222-3333-4444-555555555555</clusterUuid>
      <health>
        <summary>Healthy</summary>
      </health>
    </fabric>
  </gpu>
  <gpu id="00000009:0A:00.0">
    <product_name>NVIDIA GB300</product_name>
    <uuid>GPU-aaaaaaaa-0000-0000-0000-000000000001</uuid>
    <platformInfo>
      <slot_number>7</slot_number>
      <tray_index>3</tray_index>
      <module_id>1</module_id>
    </platformInfo>
    <c2c_mode>Enabled</c2c_mode>
    <fb_memory_usage>
      <total>284208 MiB</total>
    </fb_memory_usage>
    <fabric>
      <state>Completed</state>
      <status>Success</status>
      <cliqueId>32766</cliqueId>
      <clusterUuid>11111111-2222-3333-4444-555555555555</clusterUuid>
      <health>
        <summary>Healthy</summary>
      </health>
    </fabric>
  </gpu>
</nvidia_smi_log>
