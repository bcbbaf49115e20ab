<system version="1">
  <cpu numaid="0" affinity="00000003">
    <pci busid="0008:00:00.0" class="0x060400">
      <pci busid="0008:0a:00.0" class="0x030200" vendor="0x10de">
        <gpu dev="0" sm="103">
          <nvlink target="fffffff:ff:ff.f" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0008:0b:00.0" class="0x020700" vendor="0x15b3">
        <nic>
          <net name="mlx5_0" speed="400000" port="1" guid="0x11"/>
        </nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="0000000c">
    <pci busid="0009:0a:00.0" class="0x030200" vendor="0x10de"/>
  </cpu>
  <cpu numaid="-1">
    <pci busid="0010:01:00.0" class="0x020700" vendor="0x15b3">
      <nic>
        <net name="mlx5_1" speed="400000" port="1" guid="0x12"/>
      </nic>
    </pci>
  </cpu>
</system>
