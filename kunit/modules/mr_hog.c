// SPDX-License-Identifier: GPL-2.0
/* Plays a user of a device whom the library does not see, and holds its MRs while it is loaded. */
#include <linux/module.h>
#include <rdma/ib_verbs.h>

static char *netdev = "strict-net";
module_param(netdev, charp, 0444);
MODULE_PARM_DESC(netdev, "The device's netdev");

static unsigned int count = UINT_MAX;
module_param(count, uint, 0444);
MODULE_PARM_DESC(count, "How many MRs to take; by default, all that are left");

static struct ib_device *device;
static struct ib_pd *pd;
static LIST_HEAD(mrs);

static int __init mr_hog_init(void)
{
	struct net_device *ndev = dev_get_by_name(&init_net, netdev);
	struct ib_mr *mr;

	device = ndev ? ib_device_get_by_netdev(ndev, RDMA_DRIVER_UNKNOWN) : NULL;
	dev_put(ndev);
	if (!device)
		return -ENODEV;
	pd = ib_alloc_pd(device, 0);
	if (IS_ERR(pd)) {
		ib_device_put(device);
		return PTR_ERR(pd);
	}
	for (unsigned int taken = 0; taken < count; taken++) {
		mr = ib_alloc_mr(pd, IB_MR_TYPE_MEM_REG, 1);
		if (IS_ERR(mr))
			break;
		list_add(&mr->qp_entry, &mrs);
	}
	return 0;
}

static void __exit mr_hog_exit(void)
{
	struct ib_mr *mr, *next;

	list_for_each_entry_safe(mr, next, &mrs, qp_entry)
		ib_dereg_mr(mr);
	ib_dealloc_pd(pd);
	ib_device_put(device);
}

module_init(mr_hog_init);
module_exit(mr_hog_exit);
MODULE_DESCRIPTION("Takes a device's MRs, for tests");
MODULE_LICENSE("GPL v2");
