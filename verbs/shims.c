// SPDX-License-Identifier: GPL-2.0

#include <linux/dma-mapping.h>
#include <linux/iommu-dma.h>
#include <linux/local_lock.h>
#include <linux/memremap.h>

#include "shims.h"

/* Those on every I/O's path are notrace, like the inline functions that they stand for. */

notrace unsigned long rs_shim_spin_lock_irqsave(spinlock_t *lock)
{
	unsigned long flags;

	spin_lock_irqsave(lock, flags);
	return flags;
}

notrace void rs_shim_spin_unlock_irqrestore(spinlock_t *lock, unsigned long flags)
{
	spin_unlock_irqrestore(lock, flags);
}

void rs_shim_list_del(struct list_head *entry)
{
	list_del(entry);
}

void rs_shim_list_add_tail(struct list_head *entry, struct list_head *head)
{
	list_add_tail(entry, head);
}

notrace void *rs_shim_kmalloc(size_t size)
{
	return kmalloc(size, GFP_KERNEL | __GFP_NOWARN);
}

/* With a constant size, the compiler picks the cache. */
notrace void *rs_shim_kmalloc_small(void)
{
	return kmalloc(RS_SMALL_ALLOCATION, GFP_KERNEL);
}

struct page *rs_shim_zero_page(void)
{
	return ZERO_PAGE(0);
}

u64 rs_shim_page_to_virt(struct page *page)
{
	return (uintptr_t)page_address(page);
}

u64 rs_shim_page_to_phys(struct page *page)
{
	return page_to_phys(page);
}

bool rs_shim_is_pci_p2pdma_page(struct page *page)
{
	return is_pci_p2pdma_page(page);
}

int rs_shim_ib_dma_map_sgtable(struct ib_device *dev, struct sg_table *table,
			       enum dma_data_direction dir)
{
	return ib_dma_map_sgtable_attrs(dev, table, dir, 0);
}

void rs_shim_ib_dma_unmap_sg(struct ib_device *dev, struct scatterlist *sg, int nents,
			     enum dma_data_direction dir)
{
	ib_dma_unmap_sg(dev, sg, nents, dir);
}

int rs_shim_dma_map_phys(struct device *dev, u64 *addr, size_t size, enum dma_data_direction dir)
{
	*addr = dma_map_phys(dev, *addr, size, dir, 0);
	return dma_mapping_error(dev, *addr);
}

bool rs_shim_dma_iova_try_alloc(struct device *dev, struct dma_iova_state *state, u64 phys,
				size_t size)
{
	return dma_iova_try_alloc(dev, state, phys, size);
}

int rs_shim_dma_iova_link(struct device *dev, struct dma_iova_state *state, u64 phys,
			  size_t offset, size_t size, enum dma_data_direction dir)
{
	return dma_iova_link(dev, state, phys, offset, size, dir, 0);
}

int rs_shim_dma_iova_sync(struct device *dev, struct dma_iova_state *state, size_t size)
{
	return dma_iova_sync(dev, state, 0, size);
}

void rs_shim_dma_iova_destroy(struct device *dev, struct dma_iova_state *state, size_t linked,
			      enum dma_data_direction dir)
{
	dma_iova_destroy(dev, state, linked, dir, 0);
}

unsigned int rs_shim_dma_get_max_seg_size(struct device *dev)
{
	return dma_get_max_seg_size(dev);
}

bool rs_shim_use_dma_iommu(struct device *dev)
{
	return use_dma_iommu(dev);
}

struct scratch {
	local_lock_t lock;	/* keeps other tasks away from the list */
	struct scatterlist list[RS_MAX_MR_DEPTH];
};

/* Allocated at load, since it would fill the room that modules share for static ones. */
static struct scratch __percpu *scratch;

int rs_shim_scratch_alloc(void)
{
	int cpu;

	scratch = alloc_percpu(struct scratch);
	if (!scratch)
		return -ENOMEM;
	for_each_possible_cpu(cpu) {
		local_lock_init(&per_cpu_ptr(scratch, cpu)->lock);
		sg_init_table(per_cpu_ptr(scratch, cpu)->list, RS_MAX_MR_DEPTH);
	}
	return 0;
}

void rs_shim_scratch_free(void)
{
	free_percpu(scratch);
}

notrace struct scatterlist *rs_shim_scratch_lock(void)
{
	local_lock(&scratch->lock);
	return this_cpu_ptr(scratch)->list;
}

notrace void rs_shim_scratch_unlock(void)
{
	local_unlock(&scratch->lock);
}
