/* SPDX-License-Identifier: GPL-2.0 */
/* Inline functions and macros of the kernel, in a form that Rust can call. */
#ifndef RDMA_RW_RS_SHIMS_H
#define RDMA_RW_RS_SHIMS_H

#include <linux/mm.h>
#include <rdma/ib_verbs.h>

/* The most pages in one of the MRs that ib_core creates for a QP. */
#define RS_MAX_MR_DEPTH 256

/* Room for the requests of one MR. */
#define RS_SMALL_ALLOCATION 192

#if defined(__BINDGEN__) && defined(CONFIG_ZONE_DEVICE)
static const unsigned long RS_ZONE_DEVICE = ZONE_DEVICE;
static const unsigned long RS_ZONES_PGSHIFT = ZONES_PGSHIFT;
#endif

unsigned long rs_shim_spin_lock_irqsave(spinlock_t *lock);
void rs_shim_spin_unlock_irqrestore(spinlock_t *lock, unsigned long flags);
void rs_shim_list_del(struct list_head *entry);
void rs_shim_list_add_tail(struct list_head *entry, struct list_head *head);
void *rs_shim_kmalloc(size_t size);
void *rs_shim_kmalloc_small(void);

struct page *rs_shim_zero_page(void);
u64 rs_shim_page_to_virt(struct page *page);
u64 rs_shim_page_to_phys(struct page *page);
bool rs_shim_is_pci_p2pdma_page(struct page *page);

int rs_shim_ib_dma_map_sgtable(struct ib_device *dev, struct sg_table *table,
			       enum dma_data_direction dir);
void rs_shim_ib_dma_unmap_sg(struct ib_device *dev, struct scatterlist *sg, int nents,
			     enum dma_data_direction dir);
int rs_shim_dma_map_phys(struct device *dev, u64 *addr, size_t size, enum dma_data_direction dir);
bool rs_shim_dma_iova_try_alloc(struct device *dev, struct dma_iova_state *state, u64 phys,
				size_t size);
int rs_shim_dma_iova_link(struct device *dev, struct dma_iova_state *state, u64 phys,
			  size_t offset, size_t size, enum dma_data_direction dir);
int rs_shim_dma_iova_sync(struct device *dev, struct dma_iova_state *state, size_t size);
void rs_shim_dma_iova_destroy(struct device *dev, struct dma_iova_state *state, size_t linked,
			      enum dma_data_direction dir);
unsigned int rs_shim_dma_get_max_seg_size(struct device *dev);
bool rs_shim_use_dma_iommu(struct device *dev);

/* This CPU's list of RS_MAX_MR_DEPTH entries. The holder must not sleep. */
struct scatterlist *rs_shim_scratch_lock(void);
void rs_shim_scratch_unlock(void);
int rs_shim_scratch_alloc(void);
void rs_shim_scratch_free(void);

#endif /* RDMA_RW_RS_SHIMS_H */
