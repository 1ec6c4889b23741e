/* SPDX-License-Identifier: GPL-2.0 */
/* Inline functions and macros of the kernel, in a form that Rust can call. */
#ifndef RDMA_RW_RS_SYS_SHIMS_H
#define RDMA_RW_RS_SYS_SHIMS_H

#include <linux/blkdev.h>
#include <linux/bvec.h>
#include <linux/dma-mapping.h>
#include <linux/mm.h>
#include <linux/proc_fs.h>
#include <linux/rcuwait.h>
#include <net/net_namespace.h>

#define RS_STACKS 9

#ifdef __BINDGEN__
static const unsigned long RS_DMA_SKIP_SYNC = BIT(DEV_FLAG_DMA_SKIP_SYNC);
static const unsigned long RS_DMA_IOMMU = BIT(DEV_FLAG_DMA_IOMMU);
#endif

#if defined(__BINDGEN__) && defined(CONFIG_ZONE_DEVICE)
static const unsigned long RS_ZONE_DEVICE = ZONE_DEVICE;
static const unsigned long RS_ZONES_PGSHIFT = ZONES_PGSHIFT;
#endif

unsigned long rs_shim_spin_lock_irqsave(spinlock_t *lock);
void rs_shim_spin_unlock_irqrestore(spinlock_t *lock, unsigned long flags);
void rs_shim_list_del(struct list_head *entry);
void rs_shim_list_add_tail(struct list_head *entry, struct list_head *head);

bool rs_shim_may_warn(void);

struct proc_dir_entry *rs_shim_proc_mkdir(const char *path);
bool rs_shim_proc_create(const char *name, struct proc_dir_entry *directory,
			 int (*show)(struct seq_file *file, void *unused));
void rs_shim_proc_remove(struct proc_dir_entry *entry);

struct page *rs_shim_zero_page(void);
u64 rs_shim_page_to_virt(struct page *page);
u64 rs_shim_page_to_phys(struct page *page);
bool rs_shim_is_pci_p2pdma_page(struct page *page);

enum rs_dma_route { RS_DMA_DIRECT, RS_DMA_STRICT_IOMMU, RS_DMA_OTHER };
enum rs_dma_route rs_shim_dma_route(struct device *dev);
bool rs_shim_dev_is_dma_coherent(struct device *dev);
void rs_shim_dma_sync_single(struct device *dev, u64 addr, u32 size, enum dma_data_direction dir,
			     bool for_cpu);
void rs_shim_dma_sync_sg(struct device *dev, struct scatterlist *sg, u32 nents,
			 enum dma_data_direction dir, bool for_cpu);

void *rs_shim_kvmalloc(size_t size);

void rs_shim_sg_set_buf(struct scatterlist *sg, const void *bytes, unsigned int size);
void rs_shim_bvec_set_virt(struct bio_vec *bvec, void *bytes, unsigned int size);
void *rs_shim_bvec_virt(const struct bio_vec *bvec);

#ifdef __BINDGEN__
static const gfp_t RS_GFP_NOIO = GFP_NOIO;
#endif

struct rs_bdev_limits {
	u64 bytes;
	u32 block_size;
	bool can_discard;
	bool is_zoned;
};

struct file *rs_shim_bdev_open(const char *path, bool writable, void *holder);
struct rs_bdev_limits rs_shim_bdev_limits(struct block_device *bdev);
void rs_shim_synchronize_rcu_tasks(void);

struct net *rs_shim_current_net(void);
void rs_shim_get_net(struct net *net);
void rs_shim_put_net(struct net *net);
bool rs_shim_net_binds_v6_only(struct net *net);

struct rs_sleeper {
	struct rcuwait wait;
	struct timer_list timer;
};

void rs_shim_sleeper_init(struct rs_sleeper *sleeper);
void rs_shim_sleeper_prepare(struct rs_sleeper *sleeper, unsigned long timeout);
void rs_shim_sleeper_wake(struct rs_sleeper *sleeper);
void rs_shim_sleeper_leave(struct rs_sleeper *sleeper);

unsigned int rs_shim_memalloc_noio_save(void);
void rs_shim_memalloc_noio_restore(unsigned int flags);
struct workqueue_struct *rs_shim_alloc_workqueue(const char *name, bool prompt);
void rs_shim_module_get(void);
void rs_shim_module_put(void);

/* This CPU's RS_STACKS stacks of memory, which are linked through the memory's first word. */
void *rs_shim_stack_pop(size_t stack);
bool rs_shim_stack_push(size_t stack, void *memory, size_t max_depth);
/* Swaps this CPU's stack with one that all share, if that is empty or, unless @give, is not. */
bool rs_shim_stack_trade(size_t stack, bool give);
/* Takes no lock: only for when the module unloads. */
void *rs_shim_stack_pop_any(size_t stack);
size_t rs_shim_stack_depth_sum(size_t stack);

#endif /* RDMA_RW_RS_SYS_SHIMS_H */
