// SPDX-License-Identifier: GPL-2.0

#include <linux/dma-mapping.h>
#include <linux/iommu-dma.h>
#include <linux/moduleparam.h>
#include <linux/pci-p2pdma.h>
#include <linux/swiotlb.h>
#include <linux/uaccess.h>
#include <rdma/ib_verbs.h>

#include "shims.h"

/* Rust modules have no string parameters. */
static char *devices = "";
module_param(devices, charp, 0444);
MODULE_PARM_DESC(devices, "Devices to create: PROFILE[:DMA[:NETDEV]],...");

const char *strict_devices_parameter(void)
{
	return devices;
}

bool strict_may_sleep(void)
{
	return preemptible() && !rcu_preempt_depth();
}

bool strict_is_cq_worker(struct ib_cq *cq)
{
	return in_task() && current_work() == &cq->work;
}

struct net *strict_init_net(void)
{
	return &init_net;
}

struct net_device *strict_netdev_get(const char *name)
{
	return dev_get_by_name(&init_net, name);
}

void strict_netdev_put(struct net_device *netdev)
{
	dev_put(netdev);
}

bool strict_netdev_is_up(struct net_device *netdev)
{
	return ib_get_curr_port_state(netdev) == IB_PORT_ACTIVE;
}

void strict_netdev_address(struct net_device *netdev, u8 *address, size_t size)
{
	memcpy_and_pad(address, size, netdev->dev_addr, netdev->addr_len, 0);
}

bool strict_virt_addr_valid(u64 address)
{
	return virt_addr_valid((void *)(uintptr_t)address);
}

int strict_copy_from_kernel(void *to, u64 address, size_t size)
{
	return copy_from_kernel_nofault(to, (void *)(uintptr_t)address, size);
}

u64 strict_phys_to_virt(u64 address)
{
	return (uintptr_t)phys_to_virt(address);
}

struct platform_device *strict_platform_device_register(void)
{
	struct platform_device *pdev;

	pdev = platform_device_register_simple(KBUILD_MODNAME, PLATFORM_DEVID_AUTO, NULL, 0);
	/* Like a server's PCI functions. On arm64, only firmware makes a device coherent. */
	if (!IS_ERR(pdev))
		dev_set_dma_coherent(&pdev->dev);
	return pdev;
}

/* dma-direct fails without a warning only for want of a bounce buffer, so offer it none. */
void strict_refuse_dma(struct device *dev, bool refuse)
{
	static struct io_tlb_mem no_slots = { .force_bounce = true };

	/* A platform device starts with its bus's, which is the default. */
	dev->dma_io_tlb_mem = refuse ? &no_slots : platform_bus.dma_io_tlb_mem;
}

struct lookup {
	const char *name;
	struct tracepoint *found;
};

static void match_tracepoint(struct tracepoint *tracepoint, void *data)
{
	struct lookup *lookup = data;

	if (!strcmp(tracepoint->name, lookup->name))
		lookup->found = tracepoint;
}

struct tracepoint *strict_tracepoint(const char *name)
{
	struct lookup lookup = { .name = name };

	for_each_kernel_tracepoint(match_tracepoint, &lookup);
	return lookup.found;
}

void strict_tracepoint_synchronize(void)
{
	tracepoint_synchronize_unregister();
}

struct pt_iommu *strict_iommu_table(struct device *dev)
{
	return use_dma_iommu(dev) ? iommupt_from_domain(iommu_get_domain_for_dev(dev)) : NULL;
}

const struct pt_iommu_ops **strict_iommu_ops(struct pt_iommu *table)
{
	return &table->ops;
}

int strict_p2pdma_add_resource(struct pci_dev *pdev, int bar)
{
	return pci_p2pdma_add_resource(pdev, bar, 0, 0);
}

void *strict_p2pmem_alloc(struct pci_dev *pdev, size_t size)
{
	return pci_alloc_p2pmem(pdev, size);
}

void strict_p2pmem_free(struct pci_dev *pdev, void *memory, size_t size)
{
	pci_free_p2pmem(pdev, memory, size);
}

u64 strict_p2pmem_bus_address(struct pci_dev *pdev, void *memory)
{
	return pci_p2pmem_virt_to_bus(pdev, memory);
}

struct page *strict_virt_to_page(void *memory)
{
	return virt_to_page(memory);
}
