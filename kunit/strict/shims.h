/* SPDX-License-Identifier: GPL-2.0 */
/* Inline functions, macros and fields that the kernel crate does not bind. */
#ifndef RDMA_STRICT_SHIMS_H
#define RDMA_STRICT_SHIMS_H

#include <linux/crc-t10dif.h>
#include <linux/generic_pt/iommu.h>
#include <linux/netdevice.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <linux/tracepoint.h>

struct ib_cq;

const char *strict_devices_parameter(void);
bool strict_may_sleep(void);
bool strict_is_cq_worker(struct ib_cq *cq);

struct net *strict_init_net(void);
struct net_device *strict_netdev_get(const char *name);
void strict_netdev_put(struct net_device *netdev);
bool strict_netdev_is_up(struct net_device *netdev);
void strict_netdev_address(struct net_device *netdev, u8 *address, size_t size);

bool strict_virt_addr_valid(u64 address);
int strict_copy_from_kernel(void *to, u64 address, size_t size);
u64 strict_phys_to_virt(u64 address);

struct platform_device *strict_platform_device_register(void);
void strict_refuse_dma(struct device *dev, bool refuse);
struct tracepoint *strict_tracepoint(const char *name);
void strict_tracepoint_synchronize(void);

/* NULL unless an IOMMU translates the device's DMA. */
struct pt_iommu *strict_iommu_table(struct device *dev);
const struct pt_iommu_ops **strict_iommu_ops(struct pt_iommu *table);

int strict_p2pdma_add_resource(struct pci_dev *pdev, int bar);
void *strict_p2pmem_alloc(struct pci_dev *pdev, size_t size);
void strict_p2pmem_free(struct pci_dev *pdev, void *memory, size_t size);
u64 strict_p2pmem_bus_address(struct pci_dev *pdev, void *memory);
struct page *strict_virt_to_page(void *memory);

#endif /* RDMA_STRICT_SHIMS_H */
